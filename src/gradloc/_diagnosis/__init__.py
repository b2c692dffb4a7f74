"""From a finding to a record: where each blamed thing is, why its gradient is large, and what to do."""
