"""Who waits, who runs, and how work is ended from outside."""
