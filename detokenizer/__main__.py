from detokenizer.service import serve
from tokenline.runtime.stage import run_stage

run_stage("detokenizer", serve)
