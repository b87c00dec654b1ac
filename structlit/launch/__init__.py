"""Starting or joining the processes of a job, and ending it when one fails."""
