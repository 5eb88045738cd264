"""Chat templates: rendering conversations, reading tool calls back, and exporting a template."""
