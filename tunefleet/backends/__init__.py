"""All use of Triton's and TileLang's internals. Each backend loads only once its compiler has."""
