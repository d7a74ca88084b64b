"""What operations mean and how they run. Programs should import `tridnn.frontend`; these modules are internal."""
