"""Raw rewards, the stack that sums them, and the advantages that a trainer would see."""
