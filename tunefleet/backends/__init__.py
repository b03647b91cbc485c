"""All use of the compilers' internals. The rest of tunefleet reaches them through ``registry`` and ``interception``."""
