"""Whatever a trainer or harness wrote, as one table with a row per rollout."""
