"""Run the variants of a study through torchrun, and compare them with its baseline."""
