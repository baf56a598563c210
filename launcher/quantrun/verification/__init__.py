"""Reading a checkpoint as a server would. Nothing here uses the exporters, so that it cannot share their mistakes."""
