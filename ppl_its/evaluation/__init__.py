"""What a policy is worth on a log, and the paper's bound on regret."""
