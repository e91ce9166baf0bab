import { readFileSync } from 'node:fs';

import { Decoder } from '../../lib/models/decoder';
import { planModel } from '../../lib/models/layers';
import { fixturePath } from '../support/fixtures';

export const planOf = (config, options?) => planModel(new Decoder(config), options);

export const layersFromConfig = (config, options?) => planOf(config, options).layers;

/** The cases that scripts/peers/record-configs.py wrote to a file. */
export const recorded = (name, path = fixturePath(`configs/${name}.json`)) =>
  JSON.parse(readFileSync(path, 'utf8'));

export const unpack = ({ distinct, order }) => [...order].map((digit) => distinct[digit]);
