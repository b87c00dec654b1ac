"""What a call shows and leaves on record: the progress bar, the overview, the ranks' logs and `report.json`."""
