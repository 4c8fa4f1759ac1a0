"""The training log: the rollouts that the trainer learned from, and its own curves in trainer_state.json."""
