"""Ways to see into a compilation. Nothing here changes what is fused."""
