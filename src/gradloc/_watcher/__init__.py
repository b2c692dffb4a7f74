"""The flow of a step: record its passes, measure its gradient, search a spike, apply the remedy, write it down."""
