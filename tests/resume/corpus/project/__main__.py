import hydra
import torch
import toy

from project import engine


@hydra.main(".", "config", version_base=None)
def main(config):
    toy.seed()
    model = toy.network()
    engine.fit(model, torch.optim.Adam(model.parameters(), config.rate), config)
    toy.report(model, engine.steps, engine.Tally.losses)


main()
