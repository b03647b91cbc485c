"""The Triton backend. Only `backend` can be imported without Triton."""
