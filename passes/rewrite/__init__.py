"""Put recognised fusions into the graph: order, merge and emit them."""
