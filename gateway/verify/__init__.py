"""`burstgate verify`: sends tool tasks or saved requests to any server, and judges the replies."""
