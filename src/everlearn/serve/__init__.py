"""An OpenAI-compatible server. docs/serve.md describes it; `server.py` puts its parts together."""
