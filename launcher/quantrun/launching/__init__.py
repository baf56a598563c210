"""Starting ranks and reporting how they ended. Imports torch only to start them."""
