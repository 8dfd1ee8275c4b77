"""What every family does with requests: parsing and limits, columns of IDs, and the stages of a call."""
