from tiny import unflushed  # noqa: F401
