"""What a checkpoint's bytes mean.

`formats` recognises a file. A torch file is a `zip` archive that holds one of the `pickles`;
`legacy` and `safetensors` read the other formats. This layer opens no file: it reads from a
`Source`, and writes to a function.
"""
