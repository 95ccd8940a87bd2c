"""An agent with a replay buffer learns inside episodes, after some steps without learning."""

import copy
import random
from collections import deque, namedtuple

import numpy as np
import torch
import toy

Transition = namedtuple("Transition", "state action reward")


class Walk:
    def __init__(self):
        self.dice = np.random.default_rng(0)

    def reset(self):
        self.place, self.moves = self.dice.normal(size=4).astype("float32"), 0
        return self.place.copy()

    def step(self, action):
        self.place[action] += 1
        self.moves += 1
        return self.place.copy(), -float(abs(self.place).sum()), self.moves == 7


class Agent:
    def __init__(self):
        self.network = torch.nn.Linear(4, 4)
        self.target, self.memory = copy.deepcopy(self.network), deque(maxlen=20)
        self.optimizer = torch.optim.Adam(self.network.parameters(), 0.01)

    def learn(self):
        if len(self.memory) < 10:
            return
        states, _, rewards = zip(*random.sample(self.memory, 4), strict=True)
        states = torch.from_numpy(np.stack(states))
        wanted = torch.tensor(rewards)[:, None] + self.target(states).detach()
        toy.update(self.network, self.optimizer, states, wanted)


toy.seed()
world, agent, returns = Walk(), Agent(), []
for episode in range(6):
    state, done, total = world.reset(), False, 0
    while not done:
        action = int(agent.network(torch.from_numpy(state)).argmax())
        state, reward, done = world.step(action if random.random() > 0.3 else 0)
        agent.memory.append(Transition(state, action, reward))
        agent.learn()
        total += reward
    returns.append(total)
    if episode % 3 == 2:
        agent.target.load_state_dict(agent.network.state_dict())
toy.report(agent.network, agent.target, returns)
