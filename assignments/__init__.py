"""Eight assignments: python -m assignments start N DIR, and python -m assignments grade N DIR..."""
