"""How a window of micro-batches becomes an update."""
