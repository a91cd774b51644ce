"""The `chat` suite, which tests a server's chat route: its template, parsers and streaming.

`task` sends the requests, and `parts` has the sub-checks on the replies.
"""
