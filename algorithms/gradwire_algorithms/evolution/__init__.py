"""Knowledge Evolution (Taha et al., 2021): its masks, and the slim network."""
