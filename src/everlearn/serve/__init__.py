"""An OpenAI-compatible server, which docs/serve.md describes. `server.py` puts the parts together.

A route in `app` parses a request (`protocol`) and queues it as a `Job`. The `worker` thread runs the job through
`generation` or `classification`, on the model that the `reloader` loaded last. The job's events go back to the route,
which formats them (`responses`).
"""
