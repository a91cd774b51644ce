"""The benchmark tasks that teams already use."""
