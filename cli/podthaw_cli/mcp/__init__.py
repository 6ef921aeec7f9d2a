"""`podthaw mcp`: five read-only tools for an assistant, over the Model Context Protocol.

    client ──stdio──> server ──a process for each call──> worker ──> answers ──> the commands' own logic
                        ^                                               │                  │
                        └──────────── marked text <── fitting <─────────┘           read_only client

`tools` declares the arguments, which only select. Where to read and as whom is fixed when the server starts.
"""
