from broker.service import BrokerService
from tokenline.runtime.stage import run_stage

run_stage("broker", lambda stage: BrokerService(stage).run())
