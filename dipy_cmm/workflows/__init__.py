"""One thin DIPY workflow a command: read, call the library, write."""
