"""PersonaPlex holds a spoken conversation."""

from omni_sm_serve.models.family import Family, has_files

FAMILY = Family("personaplex", folder_names={"personaplex": has_files("tokenizer_spm_32k_3.model", "voices.tgz")})
