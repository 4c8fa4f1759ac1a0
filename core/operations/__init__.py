"""Running unattended: what a sweep has to do and in what order, what it waits for, and what it leaves behind."""
