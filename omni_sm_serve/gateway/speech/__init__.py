"""Makes speech that the engine cannot make in one call: of long texts, and in other formats, rates and speeds."""
