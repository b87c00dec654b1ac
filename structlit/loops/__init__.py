"""What happens in a call, in order: functions over a `Call`."""
