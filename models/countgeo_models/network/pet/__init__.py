"""The point-query quadtree (PET) of Liu et al., 2023."""
