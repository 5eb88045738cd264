"""Parts that methods and learners are built from: adapters, soft prompts and the router."""
