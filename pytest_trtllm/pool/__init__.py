"""Starting and calling worker processes, from the side of the pytest process.

`handles` has the objects that tasks call. Behind them `pool` keeps the loaded engines, `placement`
and `leases` choose and reserve their GPUs, and `process` runs one worker.
"""
