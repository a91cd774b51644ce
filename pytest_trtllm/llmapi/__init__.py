"""The calls of TensorRT-LLM's LLM API, translated so that its tests run on any engine of our pool.

`settings` has the objects that such a test makes, and `llm` the class that it calls. `arguments`
turns that class's arguments into a spec's keys, `requests` turns a call into our requests, and
`outputs` turns our outputs into the results that the test reads.
"""
