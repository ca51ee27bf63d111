"""SentiCap (Mathews, Xie and He 2016): its corpus, streams, switch, baselines and scores."""
