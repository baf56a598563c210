"""Reading a checkpoint as a server would, and checking it. Nothing here imports a format's writer."""
