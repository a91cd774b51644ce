"""Drives a check: plan, measure, judge, report."""
