/* A finite-difference solver for the heat equation hands what its sensors read to a PINN, and takes Gauss-Newton steps
 * in its time loop. The PINN knows the equation, but neither the diffusivity nor the initial state.
 *
 *     make
 *
 *     t = 0.25: loss 4e-05, diffusivity 0.0687
 *     t = 0.50: loss 8e-10, diffusivity 0.0700
 *     t = 0.75: loss 2e-11, diffusivity 0.0700
 *     t = 1.00: loss 7e-12, diffusivity 0.0700
 *     the solver's own is 0.0700
 */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "heat.h"

enum { CELLS = 200, SENSORS = 8, READINGS = 20, STEPS_BETWEEN = 500, TRAINING_STEPS = 5 };

static const double DIFFUSIVITY = 0.07, PI = 3.14159265358979323846;

static void check(heat_t *net, int status)
{
    if (!status) return;
    fprintf(stderr, "%s\n", net ? heat_detail(net) : heat_message(status));
    exit(1);
}

static void advance(double u[CELLS + 1], double dt)
{
    double left = u[0];
    for (int i = 1; i < CELLS; i++) {
        double here = u[i];
        u[i] += dt * DIFFUSIVITY * CELLS * CELLS * (left - 2 * here + u[i + 1]);
        left = here;
    }
}

int main(void)
{
    double u[CELLS + 1], points[READINGS][SENSORS][2], values[READINGS][SENSORS], losses[HEAT_LOSS_COUNT], kappa;
    for (int i = 0; i <= CELLS; i++) u[i] = sin(PI * i / CELLS) + 0.3 * sin(2 * PI * i / CELLS);

    heat_t *net;
    check(NULL, heat_open(&net));
    for (int reading = 0; reading < READINGS; reading++) {
        double time = (reading + 1.0) / READINGS;
        for (int step = 0; step < STEPS_BETWEEN; step++) advance(u, 1.0 / (READINGS * STEPS_BETWEEN));

        /* The number of observations is fixed, so the newest reading also stands in for those to come. */
        for (int later = reading; later < READINGS; later++) {
            for (int sensor = 0; sensor < SENSORS; sensor++) {
                int cell = CELLS * (sensor + 1) / (SENSORS + 1);
                points[later][sensor][0] = (double)cell / CELLS;
                points[later][sensor][1] = time;
                values[later][sensor] = u[cell];
            }
        }
        check(net, heat_set_state(net, "training/points/sensors", points[0][0], READINGS * SENSORS * 2));
        check(net, heat_set_state(net, "training/data/sensors/values", values[0], READINGS * SENSORS));
        if (reading < 3) continue; /* too few times to say anything about a rate */

        for (int step = 0; step < TRAINING_STEPS; step++) check(net, heat_step(net, losses));
        check(net, heat_get_state(net, "params/unknowns/kappa", &kappa, 1));
        if (reading % 5 == 4) printf("t = %.2f: loss %.0e, diffusivity %.4f\n", time, losses[0], kappa);
    }
    printf("the solver's own is %.4f\n", DIFFUSIVITY);
    return heat_close(net);
}
