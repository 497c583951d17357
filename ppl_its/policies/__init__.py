"""Decision rules: from draws of the arms' values to an arm. One file for each."""
