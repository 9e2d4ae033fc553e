"""What a process shows of itself: probes, metrics, traces and logs."""
