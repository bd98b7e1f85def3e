from broker.service import BrokerService
from tokenline.stage import run_stage

run_stage("broker", lambda stage: BrokerService(stage).run())
