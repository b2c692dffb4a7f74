"""Is this step a spike, and may it be withheld or searched? Also LayerClip. Nothing here touches a tensor."""
