"""Reading recordings, and cutting them into windows."""
