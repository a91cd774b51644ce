"""The verbs: plan, record, check and accept."""
