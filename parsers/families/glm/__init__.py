"""Z.ai's GLM, from 4.5 on."""
