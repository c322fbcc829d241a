"""The operator: it watches RLJobs, plans what each one needs, and applies the plan."""
